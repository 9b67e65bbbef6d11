"""The parts of benchmarks/cost.py.

| module | job |
|---|---|
| `meta_device` | makes torch's meta device pose as an H100, so that a real-size model takes no memory |
| `shapes` | runs operators on that device |
| `values` | follows the few values on which shapes depend |
| `counter` | sees every operator, and counts it |
| `kernels` | counts a library's kernel as one, whatever its stand-in does |
| `step` | runs one rank's training phase and weight sync |
| `h100` | prices counts from measured tables |
| `estimate`, `decoding` | scale the counts to a whole step, and add generation |
"""
