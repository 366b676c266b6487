"""The six rules, and how a broken one is reported."""

RULES = {
    1: "one history",
    2: "the last copy is never destroyed",
    3: "every wait has a bound and a name",
    4: "each sample once",
    5: "progress resumes once faults stop",
    6: "commands mean what they say",
}


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"rule {rule} ({RULES[rule]}): {detail}")
        self.rule = rule


def require(condition, rule, detail):
    if not condition:
        raise Violation(rule, detail)
