"""What the routes share: the backend, the models by name, and the metrics."""

from collections.abc import Mapping
from typing import Annotated, TypeAlias, TypeVar

from fastapi import Depends, Request

from treadle import ComputeBackend, InvalidArgumentError
from treadle.models import Encoder, LanguageModel
from treadle.server.errors import Refusal
from treadle.server.metrics import Metrics

Model: TypeAlias = LanguageModel | Encoder
M = TypeVar("M", bound=Model)


class Service:
    def __init__(self, backend: ComputeBackend, models: Mapping[str, Model]) -> None:
        _check(backend, models)
        self.backend, self.models = backend, dict(models)
        self.language_models = {
            name: model for name, model in models.items() if isinstance(model, LanguageModel)
        }
        self.encoders = {name: each for name, each in models.items() if isinstance(each, Encoder)}
        self.metrics = Metrics(backend, self.language_models, self.encoders)
        self.is_running = False

    def require(self, name: str) -> None:
        if name not in self.models:
            message = f"the model {name[:200]!r} is not served. Use one of {list(self.models)}"
            raise Refusal(404, message, "model", "model_not_found")

    def choose(self, name: str, able: Mapping[str, M], task: str) -> tuple[str, M]:
        """One of the models that are `able` to do a task. No name means the only one."""
        if name:
            self.require(name)
            if name not in able:
                raise Refusal(400, f"the model {name!r} does not {task}", "model")
            return name, able[name]
        if not able:
            raise Refusal(404, f"no model is served that can {task}", "model", "model_not_found")
        if len(able) > 1:
            raise Refusal(400, f"several models can {task}. Name one of {list(able)}", "model")
        return next(iter(able.items()))


def _check(backend: ComputeBackend, models: object) -> None:
    if not isinstance(models, Mapping) or not models:
        raise InvalidArgumentError('create_app: give models as a dict, such as {"name": model}')
    for name, model in models.items():
        if not (name and isinstance(name, str) and isinstance(model, Model)):
            raise InvalidArgumentError(
                f"create_app: {name!r} must be a name, for a LanguageModel or an Encoder"
            )
        if model.backend is not backend:
            raise InvalidArgumentError(f"create_app: the model {name!r} is on another backend")
    if len(set(models.values())) < len(models):
        raise InvalidArgumentError("create_app: a model has two names. Give it one")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    if not service.is_running:
        raise Refusal(
            503,
            "the models are not loaded. Where the application is mounted in another, "
            "enter treadle.server.running(app) in that one's lifespan",
        )
    return service


Served = Annotated[Service, Depends(_service)]
