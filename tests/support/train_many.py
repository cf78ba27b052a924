"""Runs on every rank: trains each of a list of settings. `own_model` names a test model, with its arguments."""

import json
import sys
from functools import partial

import hvdtrain
from tests.support import models

for settings in json.loads(sys.argv[1]):
    name, arguments = settings.pop("own_model", (None, {}))
    config = hvdtrain.load_config(settings.pop("config", "mnist.yaml"), **settings)
    try:
        hvdtrain.train(config, model=partial(getattr(models, name), **arguments) if name else None)
    except hvdtrain.UserError:
        print(f"raised in {config.run_dir.name}", flush=True)
