"""Which modules `fp8plan run` compiles, given the trained parameters."""

import copy

from torch import nn

from fp8plan.runtime.autocompile.selection import find_root_modules, get_parameter_ids, get_trainable_ids, select_models
from tests.support import ResidualNet, build_llama


class Wrapper(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def select_trainable_models(module):
    return select_models(module, get_trainable_ids(module), set())


def test_find_root_modules_finds_a_copy_by_one_parameter():
    model = copy.deepcopy(ResidualNet())
    assert find_root_modules({id(model.out.weight)}) == [model]


def test_select_models_keeps_a_model_with_frozen_blocks_whole():
    model = ResidualNet()
    model.blocks[0].requires_grad_(False)
    assert select_trainable_models(model) == [model]


def test_select_models_keeps_a_transformers_model_with_a_frozen_backbone_whole():
    model = build_llama()
    model.model.requires_grad_(False)
    assert select_trainable_models(model) == [model]


def test_select_models_excludes_a_nested_frozen_model():
    model = ResidualNet()
    root = Wrapper(inner=Wrapper(denoiser=model, vae=ResidualNet().requires_grad_(False)))
    assert select_trainable_models(root) == [model]


def test_select_models_excludes_a_model_outside_the_optimizer():
    model = ResidualNet()
    assert select_models(Wrapper(first=ResidualNet(), second=model), get_parameter_ids(model), set()) == [model]


def test_select_models_excludes_a_reward_model_only_beside_another_model():
    model, reward_model = ResidualNet(), ResidualNet()
    assert select_trainable_models(Wrapper(policy=model, reward_model=reward_model)) == [model]
    assert select_trainable_models(nn.ModuleDict({"reward_model": reward_model})) == [reward_model]


def test_select_models_excludes_a_compiled_model():
    generator, discriminator = ResidualNet(), ResidualNet()
    root = Wrapper(generator=generator, discriminator=discriminator)
    assert select_models(root, get_parameter_ids(root), get_parameter_ids(generator)) == [discriminator]
