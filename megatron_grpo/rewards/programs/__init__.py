"""Run the programs that a model writes: as a reward, and as a tool."""
