"""fp16's dynamic loss scale. One rule serves every engine, so the scale carries over between them."""

from pydantic import BaseModel

from tinyds.config.schema import TrainingSettings


class LossScale(BaseModel):
    """The current scale, as a checkpoint stores it."""

    value: float
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew

    def update(self, overflowed: bool, settings: TrainingSettings) -> None:
        if not settings.loss_scale_window:  # which keeps the scale fixed
            return
        if overflowed:
            self.good_steps = 0
            self.overflows += 1
            if self.overflows >= settings.loss_scale_hysteresis:
                self.value = max(self.value / 2, settings.min_loss_scale)
            return
        self.good_steps += 1
        if self.good_steps >= settings.loss_scale_window:
            self.value *= 2
            self.good_steps = 0
            self.overflows = 0

    def can_fall(self, settings: TrainingSettings) -> bool:
        return settings.loss_scale_window > 0 and self.value > settings.min_loss_scale
