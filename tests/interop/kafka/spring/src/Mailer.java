package millrace.mailer;

import java.nio.charset.StandardCharsets;
import java.util.Scanner;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.boot.CommandLineRunner;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.core.KafkaTemplate;

/** Sends each line of its input and prints what it receives. The line "hang" jams its listener. */
@SpringBootApplication
public class Mailer implements CommandLineRunner {
    private final KafkaTemplate<String, String> template;
    private volatile boolean hangs;

    Mailer(KafkaTemplate<String, String> template) {
        this.template = template;
    }

    public static void main(String[] arguments) {
        SpringApplication.run(Mailer.class, arguments);
    }

    @Override
    public void run(String... arguments) {
        Scanner input = new Scanner(System.in, StandardCharsets.UTF_8);
        while (input.hasNextLine()) {
            String line = input.nextLine();
            if (line.equals("hang")) {
                hangs = true;
                System.out.println("will hang");
            } else {
                template.send("email.send", line).join();
            }
        }
    }

    @KafkaListener(topics = "email.send", groupId = "email-send-group")
    void receive(ConsumerRecord<String, String> record) throws InterruptedException {
        System.out.println("received " + record.partition() + " " + record.value());
        if (hangs) {
            new CountDownLatch(1).await();
        }
    }
}
