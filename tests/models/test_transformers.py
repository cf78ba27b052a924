"""The models of the transformers library, against that library itself."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hvdtrain import Config, UserError, load_config, train
from hvdtrain.commands import export
from hvdtrain.models import building, class_names, fitting, pretrained, transformers_models
from hvdtrain.models.card import Card, read_weights
from tests.support.foreign import CLASSES, assert_predicts, photo, probabilities, shaken
from tests.support.jobs import assert_same, summary, weights
from tests.support.using import evaluation

VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SMALL = {
    "beit": VIT | {"intermediate_size": 8, "use_relative_position_bias": True},
    "convnext": STAGES | {"num_stages": 2},
    "convnextv2": STAGES | {"num_stages": 2},
    "deit": VIT | {"intermediate_size": 8},
    "dinov2": VIT | {"image_size": 48},
    "dinov2_with_registers": VIT,
    "regnet": STAGES | {"embedding_size": 8, "groups_width": 4},
    "resnet": STAGES | {"embedding_size": 8},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2, "image_size": 32},
    "vit": VIT | {"intermediate_size": 8},
}
STATISTICS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
SQUASHING = ("ViTImageProcessor", {"size": {"height": 32, "width": 32}})
CROPPING = ("BitImageProcessor", {"size": {"shortest_edge": 35}, "crop_size": {"height": 32, "width": 32}})
BY_FRACTION = ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.82})
PROCESSORS = {"vit": SQUASHING, "resnet": BY_FRACTION, "convnext": BY_FRACTION}


@pytest.fixture(scope="module")
def transformers():
    """It takes seconds to import, which collecting the other tests should not cost."""
    import transformers

    return transformers


@pytest.fixture
def publish(transformers):
    """Saves a folder as transformers does. Gives the network, and its input for photo.png."""

    def save(model_type, is_backbone=False, processing=None, **more):
        torch.manual_seed(0)
        described = SMALL[model_type] | {"id2label": dict(enumerate(CLASSES))} | more
        config = transformers.AutoConfig.for_model(model_type, **described)
        if is_backbone:
            network = transformers.AutoModel.from_config(config)
        else:
            network = getattr(transformers, type(config).__name__.replace("Config", "ForImageClassification"))(config)
        shaken(network).save_pretrained("theirs")
        name, sizes = PROCESSORS.get(model_type, CROPPING)
        processor = getattr(transformers, name)(**sizes | STATISTICS | (processing or {}))
        processor.save_pretrained("theirs")
        return network, processor(photo(), return_tensors="pt")

    return save


@pytest.mark.parametrize("model_type", transformers_models.MODEL_TYPES)
def test_a_classifier_predicts_as_in_transformers(model_type, publish):
    network, inputs = publish(model_type)
    assert_predicts("theirs", network(**inputs).logits)


def test_a_processor_that_neither_rescales_nor_normalises(publish):
    network, inputs = publish("vit", processing={"do_rescale": False, "do_normalize": False})
    assert_predicts("theirs", network(inputs["pixel_values"].float()).logits)


def test_a_single_label_is_a_sigmoid(publish):
    network, inputs = publish("resnet", id2label={0: "cracked"})
    expected = network(**inputs).logits.sigmoid().item()
    assert probabilities("theirs") == pytest.approx({"cracked": expected, "not cracked": 1 - expected}, abs=2e-4)


def test_imagenet_s_classes_in_words_become_the_names_of_its_folders(publish):
    synsets = class_names.imagenet_synsets()
    publish("resnet", id2label=dict(enumerate(f"{class_names.imagenet_names()[each]}, or so" for each in synsets)))
    assert pretrained.fetch("theirs", None, offline=True).classes == synsets


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"is_backbone": True}, "backbone without a head. Fine-tune it"),
        ({"problem_type": "multi_label_classification"}, "several classes"),
        ({"problem_type": "regression"}, "regression"),
        ({"processing": {"size": {"height": 32, "width": 48}}}, "does more than.*Say it with --image-size"),
        ({"processing": {"resample": 0}}, "does more than"),
    ],
)
def test_what_would_score_otherwise_than_at_home_is_refused(arguments, words, publish):
    publish("vit", **arguments)
    with pytest.raises(UserError, match=words):
        probabilities("theirs")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "type bert, which hvdtrain cannot build"),
        ({"num_hidden_layers": 3}, "tensors are missing"),
        ({"num_hidden_layers": 1}, "tensors are not the model's"),
        ({"intermediate_size": 4}, "have another shape"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(change, words, publish):
    publish("vit")
    config = Path("theirs/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=words):
        probabilities("theirs")


def test_without_the_extra_the_error_says_how_to_get_it(publish, monkeypatch):
    publish("resnet")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        probabilities("theirs")


def test_an_option_cannot_name_code_to_download():
    card = Card("transformers/vit", CLASSES, 3, 32, 32, 32, [0.5], [0.5], model_options={"attn_implementation": "a/b"})
    with pytest.raises(UserError, match="has no option attn_implementation"):
        building.build(card, Config())


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "resnet", "convnext"])
def test_a_backbone_gets_a_new_head(model_type, publish):
    backbone, _ = publish(model_type, is_backbone=True, id2label=None)
    source = pretrained.fetch("theirs", None, offline=True)
    card = Card(source.model, ["0", "1"], 3, 32, 32, 32, [0.5], [0.5], model_options=source.options)
    model = building.build(card, Config(seed=1))
    kept_head, _ = fitting.load_into(model, source, card)
    assert not kept_head
    expected = {name: each for name, each in backbone.state_dict().items() if not name.startswith("pooler.")}
    assert_same(model.base_model.state_dict(), expected)


def tuning(photos, **settings):
    return load_config("finetune", pretrained="theirs", data_dir=photos, batch_size=32, run_dir="run", **settings)


@pytest.mark.ci
@pytest.mark.parametrize("model_type", ["dinov2", "resnet"])
def test_a_frozen_backbone_stays_as_it_was_and_brings_its_preprocessing(model_type, publish, photos):
    backbone, _ = publish(model_type, is_backbone=True)
    train(tuning(photos, freeze_backbone=True, max_steps=2))
    saved, card, _ = read_weights(Path("run/model.safetensors"))
    assert (card.image_size, card.interpolation, card.mean) == (32, "bicubic", STATISTICS["image_mean"])
    assert card.resize == {"dinov2": 35, "resnet": 39}[model_type]
    assert_same({name: saved[f"{model_type}.{name}"] for name in backbone.state_dict()}, backbone.state_dict())
    assert any(each.any() for name, each in saved.items() if name.startswith("classifier") and name.endswith("bias"))


@pytest.mark.ci
@pytest.mark.parametrize("model_type", transformers_models.MODEL_TYPES)
def test_a_fine_tuned_run_resumes_and_goes_back_to_transformers(model_type, publish, photos, transformers):
    """At another size than that of its position embeddings."""
    publish(model_type)
    config = tuning(photos, image_size=40, epochs=3, dropout=0.1, layer_decay=0.9)
    train(replace(config, max_steps=1))
    train(config)
    train(replace(config, run_dir=Path("whole"), recompute_activations=True))
    assert_same(weights(), weights("whole"))
    assert evaluation("run").facts["val_loss"] == pytest.approx(summary()["val_loss"], abs=1e-5)
    assert export.main(["run", "ours"], None) == 0
    network = transformers.AutoModelForImageClassification.from_pretrained("ours", use_kernels=False)
    inputs = transformers.AutoImageProcessor.from_pretrained("ours")(photo(), return_tensors="pt")
    for name in ("run", "ours"):
        assert_predicts(name, network(**inputs).logits, list(network.config.id2label.values()))


@pytest.mark.ci
@pytest.mark.parametrize("target", ["model.pt2", "model.onnx"])
@pytest.mark.parametrize("model_type", ["vit", "dinov2", "resnet", "convnext"])
def test_a_classifier_is_exported_to_a_file(model_type, target, publish):
    publish(model_type)
    assert export.main(["theirs", target], None) == 0  # which compares the file's logits with ours


def test_drop_path_reaches_the_layers_or_is_refused():
    def build(model_type):
        options = SMALL[model_type]
        card = Card(f"transformers/{model_type}", CLASSES, 3, 32, 32, 32, [0.5], [0.5], model_options=options)
        return building.build(card, Config(drop_path=0.2))

    assert [each.drop_prob for each in build("convnext").modules() if hasattr(each, "drop_prob")][-1] == 0.2
    with pytest.raises(UserError, match="has no drop path"):
        build("vit")
