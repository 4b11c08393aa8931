"""The one exception that says no."""


class Refusal(ValueError):
    """Something that we will not run: what was found, what is required, and what to do."""

    def __init__(self, found: str, required: str, remedy: str) -> None:
        super().__init__(found, required, remedy)
        self.found = found
        self.required = required
        self.remedy = remedy

    def __str__(self) -> str:
        return (
            f"dsv41-moe refuses: {self.found}.\n"
            f"  Required: {self.required}.\n"
            f"  Remedy: {self.remedy}."
        )
