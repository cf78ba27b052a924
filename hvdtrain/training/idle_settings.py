"""Judges what settings need of the data, the model and the components, for a new run."""

from dataclasses import replace
from functools import partial

from hvdtrain.config import Config, needs
from hvdtrain.config.idle import Choices, Judges
from hvdtrain.config.schema import DEFAULTS
from hvdtrain.models import constructing, fitting
from hvdtrain.optim.ema import EmaSchedule
from hvdtrain.optim.optimizers import find_optimizer, gets_setting
from hvdtrain.runtime.gradients.sync import checksum
from hvdtrain.tasks.choosing import find_loss
from hvdtrain.training.plan import Plan
from hvdtrain.training.supplied import Supplied


def check_early(config: Config, supplied: Supplied) -> None:
    """All that can be told before the data is read."""
    _choices(config, supplied).refuse_idle(_judges_of_components(config, supplied))
    for component in supplied.components(config):
        component.refuse_text_options()


def check_plan(asked: Config, plan: Plan) -> list[str]:
    """Gives the settings that are idle and are let through."""
    choices = _choices(asked, plan.supplied)
    judges: Judges = {
        **_judges_of_components(asked, plan.supplied),
        needs.IMAGES: partial(_prepares_images, plan),
        needs.DRAWN_SPLIT: lambda name: plan.dataset.holds_out,
        needs.AVERAGING: lambda name: not asked.averages_weights or not EmaSchedule(plan.schedule).is_a_copy,
    }
    choices.refuse_idle({**judges, needs.INITIAL_WEIGHTS: partial(_changes_initial_weights, plan)})
    if asked.model_options:
        card = replace(plan.card, model_options=plan.config.model_options)
        constructing.find_model(card, plan.supplied.model).refuse_text_options()
    return choices.idle(judges)  # without that last judge, which builds models


def _choices(config: Config, supplied: Supplied) -> Choices:
    objects = {"model": supplied.model, "data_dir": supplied.train_data}
    return Choices(config, [name for name, given in objects.items() if given is not None])


def _judges_of_components(config: Config, supplied: Supplied) -> Judges:
    optimizer = find_optimizer(config, supplied.optimizer)
    return {
        needs.FILES: lambda name: supplied.train_data is None,
        needs.TRAINED_BACKBONE: lambda name: not config.freeze_backbone or supplied.hooks,  # which may unfreeze it
        # LARS uses no trust ratio for parameters that are excluded from decay. A user's optimizer may do likewise.
        needs.WEIGHT_DECAY: lambda name: config.weight_decay or optimizer.name == "lars" or optimizer.is_own,
        needs.OPTIMIZER_ARGUMENT: partial(gets_setting, optimizer),
        needs.LOSS_ARGUMENT: find_loss(config, supplied.loss).gets_setting,
        needs.LOSS_COLUMNS: lambda name: find_loss(config, supplied.loss).is_own,  # its trial tells the rest
    }


def _prepares_images(plan: Plan, name: str) -> bool:
    shape = plan.dataset.source.ready_shape
    is_side = name in ("image_size", "val_image_size", "val_resize")  # which the tensors may have already
    asked = getattr(plan.config, name)
    return not shape or (is_side and shape[:2] in (asked, (asked, asked)))


def _changes_initial_weights(plan: Plan, name: str) -> bool:
    def initial_weights(config: Config) -> object:
        model = replace(plan, config=config).new_model_on_cpu()
        if plan.pretrained:
            fitting.load_into(model, plan.pretrained, plan.card)
        return checksum(model.parameters())

    return initial_weights(plan.config) != initial_weights(replace(plan.config, **{name: DEFAULTS[name]}))
