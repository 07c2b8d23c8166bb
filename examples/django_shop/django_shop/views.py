from django.core.exceptions import BadRequest
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.views.decorators.http import require_POST

from bridge.contrib.django import get_messenger
from django_shop.messages import OrderPlaced
from django_shop.models import Order

IN_STOCK = 10


@require_POST
@transaction.atomic
def place_order(request: HttpRequest, quantity: int) -> HttpResponse:
    order = Order.objects.create(quantity=quantity)
    get_messenger().dispatch(OrderPlaced(order.id))
    if quantity > IN_STOCK:
        raise BadRequest("Out of stock.")  # The message is rolled back too.
    return HttpResponse(str(order.id))


urlpatterns = [path("orders/<int:quantity>", place_order)]
