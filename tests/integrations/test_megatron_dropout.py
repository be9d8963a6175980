"""The masks of our dropout. `test_megatron_options` checks where they act, against stock Megatron."""

from itertools import combinations
from types import SimpleNamespace

import torch
from stock_megatron import described

from moe.integrations.megatron import NonuniformGPTModel
from moe.integrations.megatron.dropout import Dropout
from moe.layers import jitter


def tokens_of(samples, seq_len, mine=None, training=True):
    """What dropout needs of a `TokenSlice`."""
    batch = SimpleNamespace(samples=samples, training=training)
    return SimpleNamespace(batch=batch, seq_len=seq_len, mine=mine or slice(0, len(samples) * seq_len))


def dropouts_of(seed):
    config, arguments = described("Mixtral", hidden_size=64, hidden_dropout=0.2, attention_dropout=0.2)
    model = NonuniformGPTModel(config, **arguments, seed=seed)
    return [module for module in model.modules() if isinstance(module, Dropout)]


def test_masks_have_the_rate_and_are_independent_across_seeds_layers_heads_and_samples():
    length, rate = 64, 0.2
    dropouts = [*dropouts_of(seed=0), *dropouts_of(seed=1)]
    assert len(dropouts) == 2 * (1 + 2 * 3)
    masks = []
    for dropout in dropouts:
        for samples in (range(2), range(8, 10)):  # As two steps have.
            if dropout.key[-1] == "heads":
                for head in range(2):
                    masks += dropout.of_head(torch.ones(2, length, length), head, samples).flatten(1)
            else:
                masks += dropout(torch.ones(2 * length, 64), tokens_of(samples, length)).view(2, -1)
    masks = torch.stack(masks)
    assert masks.unique().tolist() == [0, 1 / (1 - rate)]
    # Each limit is five standard deviations, and the draws are fixed.
    dropped, size = (masks == 0).double(), masks.shape[1]
    assert (dropped.mean(1) - rate).abs().max() < 5 * (rate * (1 - rate) / size) ** 0.5
    assert (dropped.mean() - rate).abs() < 5 * (rate * (1 - rate) / dropped.numel()) ** 0.5
    assert torch.corrcoef(dropped).fill_diagonal_(0).abs().max() < 5 / size**0.5
    for shift in (1, length):  # The next feature, and the next token.
        pair = torch.stack([dropped[:, shift:].flatten(), dropped[:, :-shift].flatten()])
        assert torch.corrcoef(pair)[0, 1].abs() < 5 / pair.shape[1] ** 0.5
    print(f"{dropped.mean():.4f} of {dropped.numel()} values dropped")


def test_a_mask_is_the_same_in_any_slice_type_and_way_of_drawing(monkeypatch):
    dropout = Dropout(0.3, (0, "dropout"), 8)

    def masks(dtype):
        whole = dropout(torch.ones(21, 8, dtype=dtype), tokens_of(range(4, 7), 7))
        part = dropout(torch.ones(9, 8, dtype=dtype), tokens_of(range(5, 7), 7, slice(3, 12)))
        assert torch.equal(part, whole[10:19])
        heads = dropout.of_head(torch.ones(3, 7, 7, dtype=dtype), 1, range(4, 7))
        assert torch.equal(dropout.of_head(torch.ones(1, 7, 7, dtype=dtype), 1, range(6, 7)), heads[2:])
        return torch.cat([whole.flatten(), heads.flatten()]) == 0

    found = [masks(torch.float64), masks(torch.bfloat16)]
    monkeypatch.setattr(jitter, "draw_in_order", jitter.draw_by_jumping)  # As a GPU draws.
    found.append(masks(torch.float32))
    assert all(torch.equal(*pair) for pair in combinations(found, 2))


def test_a_validation_drops_nothing():
    hidden = torch.ones(7, 8)
    assert Dropout(0.3, (0, "dropout"), 8)(hidden, tokens_of(range(1), 7, training=False)) is hidden
