"""A stand-in accelerator, ``standin:0``, whose memory is the host's.

Like CUDA it refuses to mix devices, has its own random generator, and is unusable after a bad index. It counts host
syncs, and can let collectives return before they finish, as NCCL does. It cannot show streams, real kernels or speed.

``device.py`` registers it for the whole process, before any backward pass. So only a test's ranks may import that.
"""
