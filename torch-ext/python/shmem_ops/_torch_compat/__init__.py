"""Every use of torch's private interfaces, each with the releases that need it.

What takes seconds to import has a submodule of its own, which is imported on first use.
"""
