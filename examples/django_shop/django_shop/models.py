from django.db import models


class Order(models.Model):
    quantity = models.IntegerField()
    is_confirmed = models.BooleanField(default=False)
