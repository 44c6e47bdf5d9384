"""fp16's loss scale. One rule serves every engine, so the scale carries over between them."""

from pydantic import BaseModel

from tinyds.config.schema import TrainingSettings


class LossScale(BaseModel):
    value: float
    good_steps: int = 0
    overflows: int = 0  # since the scale last grew

    def update(self, overflowed: bool, training: TrainingSettings) -> None:
        if not training.loss_scale_window:
            return
        if overflowed:
            self.good_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= training.loss_scale_hysteresis:
                self.value = max(self.value / 2, training.min_loss_scale)
        elif (good_steps := self.good_steps + 1) < training.loss_scale_window:
            self.good_steps = good_steps
        else:
            self.value, self.good_steps, self.overflows = self.value * 2, 0, 0

    def can_fall(self, training: TrainingSettings) -> bool:
        return bool(training.loss_scale_window) and self.value > training.min_loss_scale
