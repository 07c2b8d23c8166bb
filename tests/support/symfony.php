<?php
// A Symfony Messenger application with a real worker, retries and a failure transport.
// Its one argument is a JSON job: see `Symfony` in tests/transports/test_symfony.py.

namespace App\Message {
    class ParcelShipped
    {
        public function __construct(
            public int $parcelId,
            public string $recipientName,
            public \DateTimeImmutable $shippedAt,
        ) {
        }
    }
}

namespace {
    use App\Message\ParcelShipped;
    use Symfony\Component\EventDispatcher\EventDispatcher;
    use Symfony\Component\Messenger as M;
    use Symfony\Component\Messenger\Bridge;
    use Symfony\Component\Serializer as S;

    error_reporting(E_ALL & ~E_DEPRECATED & ~E_USER_DEPRECATED);
    ini_set('display_errors', 'stderr');
    date_default_timezone_set('UTC');
    $components = ['Messenger', 'Messenger/Bridge/Beanstalkd', 'Serializer', 'PropertyAccess',
        'PropertyInfo', 'EventDispatcher', 'ErrorHandler'];
    foreach ($components as $component) {
        require_once "Symfony/Component/$component/autoload.php";
    }
    require_once 'Doctrine/DBAL/autoload.php';

    class Always implements Psr\Container\ContainerInterface
    {
        public function __construct(private object $service)
        {
        }

        public function get($id)
        {
            return $this->service;
        }

        public function has($id): bool
        {
            return true;
        }
    }

    function open(array $transport): M\Transport\TransportInterface
    {
        $types = new Symfony\Component\PropertyInfo\Extractor\ReflectionExtractor();
        $wire = new M\Transport\Serialization\Serializer(new S\Serializer([
            new M\Transport\Serialization\Normalizer\FlattenExceptionNormalizer(),
            new S\Normalizer\DateTimeNormalizer(),
            new S\Normalizer\ArrayDenormalizer(),
            new S\Normalizer\ObjectNormalizer(propertyTypeExtractor: $types),
        ], [new S\Encoder\JsonEncoder()]));
        ['dsn' => $dsn, 'options' => $options] = $transport;
        $factory = match (strtok($dsn, ':')) {
            'amqp' => new Bridge\Amqp\Transport\AmqpTransportFactory(),
            'redis' => new Bridge\Redis\Transport\RedisTransportFactory(),
            'beanstalkd' => new Bridge\Beanstalkd\Transport\BeanstalkdTransportFactory(),
            default => null,
        };
        if ($factory) {
            return $factory->createTransport($dsn, $options, $wire);
        }
        $class = str_starts_with($dsn, 'postgresql')
            ? Bridge\Doctrine\Transport\PostgreSqlConnection::class
            : Bridge\Doctrine\Transport\Connection::class;
        $settings = $class::buildConfiguration('doctrine://default', $options);
        $database = Doctrine\DBAL\DriverManager::getConnection(['url' => $dsn]);

        return new Bridge\Doctrine\Transport\DoctrineTransport(new $class($settings, $database), $wire);
    }

    function send(M\Transport\TransportInterface $transport, array $job): void
    {
        $stamps = [new M\Stamp\BusNameStamp('a.bus.that.only.php.has')];
        if ($job['delay'] ?? 0) {
            $stamps[] = new M\Stamp\DelayStamp($job['delay']);
        }
        if ($job['key'] ?? '') {
            $stamps[] = new Bridge\Amqp\Transport\AmqpStamp($job['key']);
        }
        $shippedAt = new DateTimeImmutable('2027-01-02T03:04:05+01:00');
        $transport->send(new M\Envelope(new ParcelShipped($job['id'], 'Zoë/日本 😀', $shippedAt), $stamps));
    }

    function work(M\Transport\TransportInterface $transport, array $job): void
    {
        $events = new EventDispatcher();
        $retries = new M\Retry\MultiplierRetryStrategy($job['retries'] ?? 0, 1000);
        $events->addSubscriber(new M\EventListener\AddErrorDetailsStampListener());
        $events->addSubscriber(new M\EventListener\SendFailedMessageForRetryListener(new Always($transport), new Always($retries)));
        $events->addSubscriber(new M\EventListener\StopWorkerOnMessageLimitListener(1));
        $events->addSubscriber(new M\EventListener\StopWorkerOnTimeLimitListener($job['seconds'] ?? 30));
        if (isset($job['failures'])) {
            $events->addSubscriber(new M\EventListener\SendFailedMessageToFailureTransportListener(new Always(open($job['failures']))));
        }
        $events->addListener(M\Event\WorkerMessageReceivedEvent::class, function ($event) {
            $envelope = $event->getEnvelope();
            $parcel = $envelope->getMessage();
            echo json_encode([
                'fields' => [$parcel->parcelId, $parcel->recipientName, $parcel->shippedAt->format('c')],
                'retries' => M\Stamp\RedeliveryStamp::getRetryCountFromEnvelope($envelope),
                'error' => $envelope->last(M\Stamp\ErrorDetailsStamp::class)?->getExceptionMessage(),
                'origin' => $envelope->last(M\Stamp\SentToFailureTransportStamp::class)?->getOriginalReceiverName(),
                'time' => microtime(true),
            ]);
        });
        $handler = fn () => match ($job['handler'] ?? 'succeeds') {
            'succeeds' => null,
            'must run' => fwrite(STDERR, 'The handler ran.'),
            'throws' => throw new RuntimeException('PHP failed ż'),
            'dies' => exit(0),
        };
        $locator = new M\Handler\HandlersLocator([ParcelShipped::class => [$handler]]);
        // FrameworkBundle's default middleware, but for the one that sends.
        $bus = new M\MessageBus([
            new M\Middleware\AddBusNameStampMiddleware('messenger.bus.default'),
            new M\Middleware\RejectRedeliveredMessageMiddleware(),
            new M\Middleware\DispatchAfterCurrentBusMiddleware(),
            new M\Middleware\FailedMessageProcessingMiddleware(),
            new M\Middleware\HandleMessageMiddleware($locator),
        ]);
        (new M\Worker(['work' => $transport], $bus, $events))->run(['sleep' => 20_000]);
    }

    $job = json_decode($argv[1], true, flags: JSON_THROW_ON_ERROR);
    $job['action'](open($job['transport']), $job);
}
