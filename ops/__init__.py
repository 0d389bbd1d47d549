"""Layouts, the linear op and its kernels. Nothing here knows a file or a host."""
