"""A regular package, so that the tests import this folder and not another project's installed `examples`."""
