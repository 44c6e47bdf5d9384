"""AdamW. It is elementwise, so each rank updates its own pieces with PyTorch's fused kernel."""

from collections.abc import Mapping

from torch.optim.adamw import adamw

from tinyds.optim.optimizer import Algorithm, Tensors


class AdamW(Algorithm):
    moments = ("exp_avg", "exp_avg_sq")

    def update(
        self,
        gradients: Tensors,
        moments: Mapping[str, Tensors],
        n_updates: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        names = [name for name, gradient in gradients.items() if gradient.numel()]  # a rank's piece may be empty
        if not names:
            return
        weights = [self.sharding.pieces[name].weight for name in names]
        adamw(
            weights,
            [gradients[name] for name in names],
            exp_avgs=[moments[name]["exp_avg"] for name in names],
            exp_avg_sqs=[moments[name]["exp_avg_sq"] for name in names],
            max_exp_avg_sqs=[],
            state_steps=list(weights[0].new_full((len(weights),), n_updates)),
            fused=True,
            amsgrad=False,
            beta1=self.settings.adam_beta1,
            beta2=self.settings.adam_beta2,
            lr=learning_rate,
            weight_decay=weight_decay,
            eps=self.settings.adam_epsilon,
            maximize=False,
        )


ALGORITHM = AdamW
