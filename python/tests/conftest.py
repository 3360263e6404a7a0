import os

# Streams that share one of the GPU's queues hold each other up, and some tests stall one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
