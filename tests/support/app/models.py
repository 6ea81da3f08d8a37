from django.db import models


class Counter(models.Model):
    name = models.CharField(max_length=100, unique=True)
    value = models.IntegerField(default=0)

    def __str__(self):
        return f"{self.name}={self.value}"

    @classmethod
    def read(cls, name="n"):
        return cls.objects.filter(name=name).values_list("value", flat=True).first() or 0

    @classmethod
    def write(cls, value, name="n"):
        if not cls.objects.filter(name=name).update(value=value):
            cls.objects.create(name=name, value=value)
