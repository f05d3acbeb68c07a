package tensorspan;

import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;

/** Reaches classes that can't be linked to, because they are private or may be absent, as Delta's and Iceberg's are. */
public final class Reflection {
    /** Calls the public method of this name and number of arguments. If `target` is a class, it must be static. */
    public static Object call(Object target, String name, Object... arguments) throws Throwable {
        Method method = methodOrNull(target, name, arguments.length);
        if (method == null) {
            throw new NoSuchMethodException(name);
        }
        method.setAccessible(true);
        try {
            return method.invoke(target, arguments);
        } catch (InvocationTargetException error) {
            throw error.getCause();
        }
    }

    public static Method methodOrNull(Object target, String name, int arguments) {
        Method[] methods = (target instanceof Class ? (Class) target : target.getClass()).getMethods();
        for (int i = 0; i < methods.length; i++) {
            if (methods[i].getName().equals(name) && methods[i].getParameterCount() == arguments) {
                return methods[i];
            }
        }
        return null;
    }

    /** Loads a class of the library that `neighbour` comes from. */
    public static Class load(Object neighbour, String name) throws ClassNotFoundException {
        return neighbour.getClass().getClassLoader().loadClass(name);
    }

    public static Field fieldOrNull(Class owner, String name) {
        try {
            Field field = owner.getDeclaredField(name);
            field.setAccessible(true);
            return field;
        } catch (Exception error) {
            return null;
        }
    }
}
