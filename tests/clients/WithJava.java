import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;

/** RabbitMQ's Java client, with a headers exchange and transactions. */
public final class WithJava {
    private WithJava() {}

    public static void main(String[] arguments) throws Exception {
        List<String> delays = Arrays.asList(arguments).subList(1, arguments.length);
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(arguments[0]);
        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel();
            channel.exchangeDeclare("reminders", "x-delayed-message", true, false, Map.of("x-delayed-type", "headers"));
            channel.queueDeclare("due", true, false, false, null);
            channel.queueBind("due", "reminders", "", Map.of("kind", "reminder"));

            BlockingQueue<Delivery> arrivals = new ArrayBlockingQueue<>(delays.size() + 1);
            connection.createChannel().basicConsume("due", true, (tag, arrival) -> arrivals.add(arrival), tag -> {});

            channel.txSelect();
            publish(channel, "1");
            channel.txRollback();
            long started = System.nanoTime();
            for (String delay : delays) {
                publish(channel, delay);
            }
            channel.txCommit();

            for (int i = 0; i < delays.size(); i++) {
                Delivery arrival = arrivals.take();
                long waited = Math.round((System.nanoTime() - started) / 1e6);
                Object header = arrival.getProperties().getHeaders().get("x-delay");
                System.out.println(new String(arrival.getBody(), UTF_8) + " " + waited + " " + header);
            }
        }
    }

    private static void publish(Channel channel, String delay) throws IOException {
        Map<String, Object> headers = Map.of("kind", "reminder", "x-delay", Long.parseLong(delay));
        BasicProperties properties = new BasicProperties.Builder().deliveryMode(2).headers(headers).build();
        channel.basicPublish("reminders", "", properties, delay.getBytes(UTF_8));
    }
}
