"""Inference runtimes (TensorRT, torch and OpenVINO) behind one protocol."""
