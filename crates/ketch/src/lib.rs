//! Compiles ONNX models for GPUs and runs them.
