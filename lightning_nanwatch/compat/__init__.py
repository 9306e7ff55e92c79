"""Every private name of torch and torchmetrics that the package uses. Nothing here imports the rest of the package.

Apart from base classes and pytrees, a name is looked up when it is used and not on import. If a release drops one, its
caller therefore gets an exception, and turns off that one feature. ``tests/compat`` lists the names.

A plain attribute is read with ``attrgetter``, which adds no Python call to a step. A method that the package wraps is
named by a constant.
"""
