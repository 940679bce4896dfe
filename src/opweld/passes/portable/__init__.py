"""The passes that do not depend on the CPU. Their results can be written as ONNX."""
