"""When fusing pays. The forward program and the backward formula both decide by it."""


def gathers_in_loads(columns: int) -> bool:
    """Whether products that make `columns` columns in all from each token should gather it in their loads.

    Gathering slows every column tile, while permuting first costs one copy however many there are.
    """
    return columns <= 1536
