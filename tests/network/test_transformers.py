"""Hugging Face models, tiny and with random weights, so that nothing is downloaded."""

import pytest
import torch
from support import short, untouched

import dubiety
from dubiety import DubietyError
from dubiety.network import Network
from dubiety.network.language_models import require_shifted

pytestmark = pytest.mark.slow


def build(kind):
    import transformers

    if kind == "causal":
        config = transformers.GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config)
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    config.max_position_embeddings = 8
    return getattr(transformers, f"DistilBertFor{kind.title()}Classification")(config)


def batch(kind, rows=12, length=5):
    ids = torch.randint(1, 9, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    labels = (ids.roll(-1, 1) if kind == "causal" else ids % 2).masked_fill(~mask, -100)
    x = {"input_ids": ids, "attention_mask": mask.long()}
    return x, labels[:, 0] if kind == "sequence" else labels


@pytest.mark.parametrize("parameters", ["all", "last_layer"])
@pytest.mark.parametrize("name", ["laplace", "dropout", "vi", "sghmc", "ensemble"])
@pytest.mark.parametrize("kind", ["sequence", "token", "causal"])
def test_no_wrapper_is_needed(kind, name, parameters, tmp_path):
    net, (seen, labels), (x, y) = build(kind), batch(kind), batch(kind, 4, 7)
    options = {"method": short(name, epochs=2), "parameters": parameters, "pretrained": True}
    with untouched(net):
        posterior = dubiety.fit(net, seen | {"labels": labels}, "categorical", **options)
        p = posterior.predict(x)
    assert p.mutual_information.shape == y.shape
    assert p.mutual_information.max() > 0
    assert getattr(posterior, "shared", True)
    posterior.save(tmp_path / "net.dub")
    again = dubiety.load(tmp_path / "net.dub", build(kind)).predict(x)
    torch.testing.assert_close(again.log_prob(y), p.log_prob(y))


def test_the_likelihood_is_the_models_own_loss():
    net, (x, y) = build("token").eval(), batch("token")
    p = dubiety.fit(net, (x, y), "categorical", method="map", pretrained=True).predict(x)
    torch.testing.assert_close(-p.log_prob(y).sum() / (y >= 0).sum(), net(**x, labels=y).loss)


def test_unshifted_labels_are_refused():
    x, _ = batch("causal")
    with pytest.raises(DubietyError, match="repeat input_ids"):
        dubiety.fit(build("causal"), x | {"labels": x["input_ids"]}, "categorical")


def test_the_last_layer_of_a_tied_language_model_is_its_head():
    network = Network(build("causal"), batch("causal")[0], "last_layer")
    assert list(network.layout.slots) == ["lm_head.weight"]
    assert network.head is not None


def test_an_encoder_decoder_needs_shifted_decoder_inputs():
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
    net, (x, _) = transformers.T5ForConditionalGeneration(config), batch("causal")
    y = torch.randint(1, 9, (12, 3))
    with pytest.raises(DubietyError, match="needs decoder_input_ids"):
        dubiety.fit(net, (x, y), "categorical")
    x["decoder_input_ids"] = net.prepare_decoder_input_ids_from_labels(y)
    network = Network(net, x, "last_layer")
    assert list(network.layout.slots) == ["lm_head.weight"]
    require_shifted(network, x, y)
    with pytest.raises(DubietyError, match="repeat decoder_input_ids"):
        require_shifted(network, x | {"decoder_input_ids": y}, y)
