"""beanstalkd tubes, in the layout that Symfony uses."""
