from saved_models import source  # noqa: F401
