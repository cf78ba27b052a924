"""Runs on every rank: trains each of a list of settings. `own_model` and `own_hook` are a name and arguments."""

import json
import sys
from functools import partial

import hvdtrain
from tests.support import hooks, models, parts, stateful

for settings in json.loads(sys.argv[1]):
    name, arguments = settings.pop("own_model", (None, {}))
    hook, hook_arguments = settings.pop("own_hook", (None, {}))
    given = [(vars(hooks) | vars(parts) | vars(stateful))[hook](**hook_arguments)] if hook else []
    config = hvdtrain.load_config(settings.pop("config", "mnist.yaml"), **settings)
    try:
        hvdtrain.train(config, model=partial(getattr(models, name), **arguments) if name else None, hooks=given)
    except hvdtrain.UserError:
        print(f"raised in {config.run_dir.name}", flush=True)
