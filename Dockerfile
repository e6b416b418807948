ARG BASE=python:3.12-slim
FROM $BASE

RUN useradd --create-home --uid 1000 user \
    && install -d -o user /opt/environment /data
USER user
ENV BAYES_FEM_HOME=/opt/environment

# The environment gets a layer of its own, so that a change to the code does not rebuild it.
# .dockerignore leaves out tools/development.yml, and with it the development tools.
COPY run environment.yml /opt/bayes_fem/
COPY tools/create_environment.py /opt/bayes_fem/tools/
RUN /opt/bayes_fem/run true && rm -rf /opt/environment/pkgs /home/user/.cache
COPY . /opt/bayes_fem

# Any user can write the caches here, so `docker run --user` works too.
ENV HOME=/tmp
WORKDIR /data
ENTRYPOINT ["/opt/bayes_fem/run"]
CMD ["demo"]
