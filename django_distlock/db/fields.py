from typing import Any

from django.db import models


class ExactCharField(models.CharField):
    """Tells "Backup" from "backup" on MySQL too. Migrations import it from here."""

    def db_type(self, connection: Any) -> str:
        exact = " CHARACTER SET utf8mb4 COLLATE utf8mb4_bin" if connection.vendor == "mysql" else ""
        return f"{super().db_type(connection)}{exact}"
