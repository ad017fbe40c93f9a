"""The `onnx` exporter: an embedder with its pooling, or a reranker, checked in `onnxruntime`."""
