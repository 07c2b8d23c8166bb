<?php
// Prints the seconds for so many dispatches through the middleware that FrameworkBundle gives a bus.

use Symfony\Component\Messenger as M;

require_once 'Symfony/Component/Messenger/autoload.php';
require_once 'Psr/Container/autoload.php';

class OrderPlaced
{
}

class NoServices implements Psr\Container\ContainerInterface
{
    public function get($id)
    {
    }

    public function has($id): bool
    {
        return false;
    }
}

$handled = 0;
$handler = function (OrderPlaced $order) use (&$handled) {
    ++$handled;
};
$bus = new M\MessageBus([
    new M\Middleware\AddBusNameStampMiddleware('default'),
    new M\Middleware\RejectRedeliveredMessageMiddleware(),
    new M\Middleware\DispatchAfterCurrentBusMiddleware(),
    new M\Middleware\FailedMessageProcessingMiddleware(),
    new M\Middleware\SendMessageMiddleware(new M\Transport\Sender\SendersLocator([], new NoServices())),
    new M\Middleware\HandleMessageMiddleware(new M\Handler\HandlersLocator([
        OrderPlaced::class => [new M\Handler\HandlerDescriptor($handler)],
    ])),
]);

[$order, $count, $started] = [new OrderPlaced(), (int) $argv[1], hrtime(true)];
for ($i = 0; $i < $count; ++$i) {
    $bus->dispatch($order);
}
echo (hrtime(true) - $started) / 1e9;
exit($handled === $count ? 0 : 1);
