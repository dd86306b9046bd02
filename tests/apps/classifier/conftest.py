from saved_models import learned, samples, source  # noqa: F401
