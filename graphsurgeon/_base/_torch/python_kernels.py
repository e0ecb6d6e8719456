"""The private PyTorch name that makes meta kernels take `SymInt`s. `tests/compile/test_sizes.py` pins it."""

from torch._dispatch.python import enable_python_dispatcher

# For a block in which ops run their kernels that are written in Python. The native ones of views take plain numbers.
python_kernels = enable_python_dispatcher
