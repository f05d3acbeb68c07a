package tensorspan;

import java.util.List;
import scala.collection.JavaConverters;

/** Converts between Java's lists and Scala's sequences, in ways that both Scala 2.12 and 2.13 accept. */
public final class Scala {
    public static List list(scala.collection.Seq sequence) {
        return JavaConverters.seqAsJavaList(sequence);
    }

    public static scala.collection.immutable.List seq(List list) {
        return JavaConverters.asScalaBuffer(list).toList();
    }
}
