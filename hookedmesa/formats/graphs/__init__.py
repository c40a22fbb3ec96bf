"""Exported graphs: ONNX, TorchScript and torch.export."""
