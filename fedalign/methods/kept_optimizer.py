"""`client.keep_optimizer`: each client's optimiser state lasts from round to round."""

from fedalign.errors import InputError
from fedalign.training.hooks import ClientContext, LocalMethod, State
from fedalign.training.needs import Needs

OWN_OPTIMIZER = (
    "client.keep_optimizer cannot hold or clear single entries of the state of an optimiser given by path, as {} "
    'needs; set client.optimizer to "sgd", "adam" or "adamw"'
)


class KeptOptimizer(LocalMethod):
    """Starts a client's optimiser from the state in which that client left it. The state never travels.

    While a weight is frozen its state stands still, Adam's count of steps included, and carries on once the weight is
    free again. So FedPNU's two halves each carry on their own weights' state. A reset clears a recycled weight's state.

    FedPFN's authors keep each client's SGD momentum too. Their public code lacks the masked step of that optimiser,
    so what they do with a frozen weight's momentum is not known, and the rule here is this project's own.
    """

    capturable = True
    needs = Needs(private=True)

    def begin_phase(self, client: ClientContext) -> None:
        if client.free and not client.optimizer.is_built_in:
            raise InputError(OWN_OPTIMIZER.format("a mask"))
        client.optimizer.load(list(client.weights), client.state)

    def end_phase(self, client: ClientContext, steps: int) -> None:
        for key, now in client.optimizer.state(list(client.weights)).items():
            free = client.free.get(key.partition("/")[2])
            client.state[key] = now.clone() if free is None else now.where(free.bool(), client.state.get(key, 0))

    def end(self, client: ClientContext) -> State:
        return client.state
