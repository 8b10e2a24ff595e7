"""Triton kernels. They compute in fp32, and count rows in int64 so that offsets hold past 2^31."""
