"""What this package uses of other libraries beyond their documented interfaces.

Each library has a module here, and the scheduler's state has ``gate``. They import such names
plainly, with no fallback. setup.cfg gives the versions on which that is tested. If a later version
has moved a name, the first use of this package raises an error that says which.
"""
