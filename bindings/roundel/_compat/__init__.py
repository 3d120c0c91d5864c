"""Every private name that Roundel uses of a framework, in one module for each framework.

Look here first when a new release breaks Roundel. Each name has a test, in a test_compat.py. These
modules import nothing of Roundel's, so the core can use them too: the report times a PyTorch loop
even in a program that imports only roundel.numpy.
"""
