"""Export greedy decoding with distilgpt2, loop and all, to one ONNX file, and run it.

The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse

import onnxruntime
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import stagelift

MODEL = "distilbert/distilgpt2"
PROMPTS = ["Hello", "The capital of France is", "When the rain stopped, the two of them walked to"]


class Decoder(nn.Module):
    def __init__(self, model: nn.Module, end: int, limit: int = 24) -> None:
        super().__init__()
        self.model, self.end, self.limit = model, end, limit

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        for _ in range(self.limit):
            logits = self.model(tokens, use_cache=False, logits_to_keep=1).logits
            token = logits[:, -1].argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, token], dim=1)
            if token == self.end:
                break
        return tokens


def export(decoder: Decoder, example: torch.Tensor, path: str) -> onnxruntime.InferenceSession:
    sizes = {"tokens": {1: torch.export.Dim("prompt", max=512)}}
    converted = stagelift.convert(decoder).eval()
    torch.onnx.export(converted, (example,), path, dynamic_shapes=sizes, external_data=False)
    return onnxruntime.InferenceSession(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="decoder.onnx")
    path = parser.parse_args().path
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    decoder = Decoder(model, end=tokenizer.encode(".")[0])  # Stop at the end of a sentence.
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in PROMPTS]
    session = export(decoder, prompts[-1], path)
    for prompt in prompts:
        (tokens,) = session.run(None, {"tokens": prompt.numpy()})
        with torch.no_grad():
            same = tokens.tolist() == decoder(prompt).tolist()
        print(f"{tokenizer.decode(tokens[0])!r}: {'same as' if same else 'DIFFERS from'} eager")


if __name__ == "__main__":
    main()
