"""Where logits come from: transformers, ONNX Runtime, CTranslate2 and servers, and loading."""
