//! Internal to Ketch: reads ONNX files into graphs.
