"""What the extension needs to know of PyTorch and CuPy. It imports neither."""

import sys
from typing import Any


def describe_stream(stream: Any) -> tuple[int, int | None, bool]:
    """A stream's handle, its GPU if it says so, and whether it is never destroyed."""
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.Stream):
        if stream.device.type != "cuda":
            raise TypeError(f"a stream of {stream.device} is no GPU's")
        identity = {"stream_id": stream.stream_id, "device_index": stream.device_index}
        handle = torch.cuda.Stream(**identity, device_type=stream.device_type).cuda_stream
        # PyTorch keeps its own streams for good. The id of an external one is its handle.
        return handle, stream.device_index, handle == 0 or stream.stream_id != handle
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
        return stream.ptr, stream.device_id if stream.device_id >= 0 else None, stream.ptr == 0
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1], None, False
    raise TypeError(
        "a stream is Moorage's, PyTorch's, CuPy's or has __cuda_stream__, "
        f"which {type(stream).__name__} does not"
    )


def is_capturing() -> bool:
    """Whether a graph is being captured, as far as either library shows it."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            return True
        # Another thread's capture is on this stream, unless it names one.
        with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
            if torch.cuda.is_current_stream_capturing():
                return True
    stream = cupy.cuda.get_current_stream() if cupy else None
    return bool(stream and stream.ptr and stream.is_capturing())
