"""All that we know about the inside of WanVideoWrapper, and the checks that it is still true.

Nothing outside this package reads an attribute of the wrapper's objects, or relies on one of its names.
ComfyUI imports `loader` as it starts, so that one must stay light.
"""
