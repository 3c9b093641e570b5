from tests.models.case import Case

CASES = [Case("gated_deltanet")]
