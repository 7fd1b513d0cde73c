import runpy

import pytest
import torch
from torch import nn

from examples.edit_fake_quantise import Refiner, export, fake_quantise, quantise_linear_layers
from examples.edit_fold_batch_norm import fold_batch_norm
from examples.edit_tap_features import tap_residual_sums
from tests.editing.support import small_distilbert, small_resnet


def test_folding_removes_every_batch_norm_and_keeps_the_results():
    model, images = small_resnet(), torch.randn(4, 3, 32, 32)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    model(images)  # Gives the running statistics something to fold.
    keys = list(model.eval().state_dict())
    folded = fold_batch_norm(model).build()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    assert "layer2.0.downsample.0.weight" in folded.state_dict()
    torch.testing.assert_close(folded(images), model(images), rtol=1e-4, atol=1e-4)
    assert list(model.state_dict()) == keys


def test_fake_quantisation_reaches_into_the_loop():
    torch.manual_seed(0)
    model = Refiner()
    tree = quantise_linear_layers(model)
    assert "if change < 0.05:  # settled" in tree.source()
    quantised, inputs = tree.build(), [torch.randn(3, 4) * size for size in (0.01, 1, 30)]
    assert not torch.equal(quantised(inputs[1]), model(inputs[1]))
    for layer in model.children():
        layer.register_forward_hook(lambda _, __, output: fake_quantise(output, 1 / 32))
    for x in inputs:
        assert torch.equal(quantised(x), model(x))


def test_the_quantised_model_exports_with_its_loop():
    torch.manual_seed(0)
    quantised = quantise_linear_layers(Refiner().eval()).build()
    exported = export(quantised, torch.randn(3, 4)).run_decompositions().module()
    for size in (0.01, 1, 30):
        x = torch.randn(3, 4) * size
        torch.testing.assert_close(exported(x), quantised(x))


def test_taps_see_what_goes_into_each_layer_norm():
    model, tokens = small_distilbert().eval(), torch.randint(2, 50, (2, 7))
    tapped, features = tap_residual_sums(model)
    expected = []
    for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
        norm.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0]))
    assert torch.equal(tapped(tokens)[0], model(tokens)[0])
    assert len(features) == 5
    torch.testing.assert_close(list(features.values()), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fold_batch_norm", "fake_quantise"])
def test_an_example_runs_as_a_script(name, capsys):
    runpy.run_path(f"examples/edit_{name}.py", run_name="__main__")
    assert float(capsys.readouterr().out.rpartition("largest difference:")[2]) < 1e-3
