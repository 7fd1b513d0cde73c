"""Models from `transformers`, small and with random weights."""

import pytest
import torch
import transformers

from examples.decode_to_onnx import Decoder, export
from tests.torch.support import Function, assert_agrees, exported

pytestmark = pytest.mark.slow


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=13, initializer_range=0.5, eos_token_id=0
    )
    config._attn_implementation = "eager"
    return transformers.GPT2LMHeadModel(config).eval()


def test_decoder_in_onnxruntime(tmp_path):
    prompts = [torch.arange(n)[None] for n in (5, 1, 2, 9)]
    model = gpt2()
    decoder = Decoder(model, end=Decoder(model, -1, 3)(prompts[0])[0, -1].item(), limit=8)
    session = export(decoder, prompts[0], str(tmp_path / "decoder.onnx"))
    expected = [decoder(prompt).tolist() for prompt in prompts]
    assert [session.run(None, {"tokens": p.numpy()})[0].tolist() for p in prompts] == expected
    assert len({len(tokens[0]) - p.shape[1] for tokens, p in zip(expected, prompts)}) > 1


def test_decoder_with_a_cache():
    class Cached(Function):
        def forward(self, tokens):
            cache, new = None, tokens
            for _ in range(5):
                output = self.function(new, past_key_values=cache, use_cache=True)
                cache, new = output.past_key_values, output.logits[:, -1:].argmax(-1)
                tokens = torch.cat([tokens, new], 1)
                if new == 3:
                    break
            return tokens

    assert_agrees(Cached(gpt2()), [[1, 2, 3]], [[7, 5, 4]], [[9, 9, 2]], stage=exported)
