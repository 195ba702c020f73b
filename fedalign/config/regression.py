from fedalign.config.tasks import check_task as check_regression  # noqa: F401
