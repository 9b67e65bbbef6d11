"""Python imports this at start-up, so a command's ranks rehearse too. tools/rehearse_gpu.sh puts it on the path."""

import stand_in.imports

stand_in.imports.install()
