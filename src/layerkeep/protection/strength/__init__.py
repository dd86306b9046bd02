"""How strongly the old tasks are held. Each way to decide that is one `StrengthRule`, in one file."""

from layerkeep.protection.protector import Protector
from layerkeep.protection.strength.balanced import Balanced
from layerkeep.protection.strength.budget import Budget
from layerkeep.protection.strength.fixed import Fixed
from layerkeep.protection.strength.rule import StrengthRule


def strength_rule(protector: Protector) -> StrengthRule:
    """The one that the Keeper's settings ask for at present."""
    if not protector.settings.method.is_quadratic:
        return Balanced(protector)
    return Fixed(protector) if protector.settings.budget is None else Budget(protector)
