"""The `onnx` exporter: an embedder with its pooling, checked in `onnxruntime`."""
